# Each house of UK-DALE, unseen.
extends: disaggregate
suite:
  title: Each house of UK-DALE, unseen
  version: 1
  notes:
    - Each house is tested, over all its dates, with models that were trained on the other houses of its task.
    - UK-DALE's mains is channel 1, which all five houses have. House 4's fridge is its freezer, and its kettle includes
      a radio. Its washing machine and microwave share a meter, and are left out.
if_missing: adapt
models: [mean, co, context, anyhome]
period: 60s
appliances: [kettle, fridge, microwave, dishwasher, washing_machine]
tasks:
  - name: UK-DALE
    leave_one_out:
      - {dataset: ukdale, house: 1, mains: 1, dates: [2012-11-09, 2017-04-27]}
      - {dataset: ukdale, house: 2, mains: 1, dates: [2013-02-17, 2013-10-11], min_coverage: 0.4}
      - {dataset: ukdale, house: 3, mains: 1, dates: [2013-02-27, 2013-04-09]}
      - dataset: ukdale
        house: 4
        mains: 1
        dates: [2013-03-09, 2013-10-02]
        channels: {kettle: 3, fridge: 5, washing_machine: null, microwave: null}
      - {dataset: ukdale, house: 5, mains: 1, dates: [2014-06-29, 2014-11-14]}
