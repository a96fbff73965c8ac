# Every public house, unseen: those of UK-DALE and REFIT together, and those of REDD.
extends: disaggregate
suite:
  title: Every public house, unseen
  version: 2
  notes:
    - Each house is tested, over all its dates, with models that were trained on the other houses of its task.
    - UK-DALE's mains is channel 1, which all five houses have. House 4's fridge is its freezer, and its kettle includes
      a radio. Its washing machine and microwave share a meter, and are left out.
    - In REFIT, a fridge is all of a house's fridges and fridge-freezers, but not its freezers, and a washing machine
      all its washing machines and washer-dryers. Solar panels affect the mains of houses 11 and 21.
    - REDD's mains is the sum of both legs, and a washing machine the sum of a house's washer-dryer circuits.
if_missing: adapt
models: [mean, co, context, anyhome]
period: 60s
# REFIT's Appliance1 is channel 2.
tasks:
  - name: UK
    appliances: [kettle, fridge, microwave, dishwasher, washing_machine]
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
      - {dataset: refit, houses: [1, 2, 3, 5, 6, 7, 8, 10, 12, 13, 15, 16, 17, 19, 20, 21], lasts: 360d}
      - {dataset: refit, house: 4, lasts: 360d, channels: {fridge: 2+4}}
      - {dataset: refit, house: 9, lasts: 360d, channels: {washing_machine: 3+4}}
      - {dataset: refit, house: 11, lasts: 360d, channels: {fridge: 2+3}}
      - {dataset: refit, house: 18, lasts: 360d, channels: {fridge: 2+4, washing_machine: 5+6}}
  - name: REDD
    appliances: [fridge, microwave, dishwasher, washing_machine]
    leave_one_out:
      - {dataset: redd, lasts: 20d, min_coverage: 0.075}  # the original House 5 has 4 days of readings in 44
