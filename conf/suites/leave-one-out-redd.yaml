# Each house of REDD, unseen.
extends: disaggregate
suite:
  title: Each house of REDD, unseen
  version: 1
  notes:
    - Each house is tested, over all its dates, with models that were trained on the other houses of its task.
    - REDD's mains is the sum of both legs, and a washing machine the sum of a house's washer-dryer circuits.
if_missing: adapt
models: [mean, co, context, anyhome]
period: 60s
appliances: [fridge, microwave, dishwasher, washing_machine]
tasks:
  - name: REDD
    leave_one_out:
      - {dataset: redd, lasts: 20d, min_coverage: 0.075}  # the original House 5 has 4 days of readings in 44
