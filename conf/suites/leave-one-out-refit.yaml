# Each house of REFIT, unseen.
extends: disaggregate
suite:
  title: Each house of REFIT, unseen
  version: 2
  notes:
    - Each house is tested, over all its dates, with models that were trained on the other houses of its task.
    - In REFIT, a fridge is all of a house's fridges and fridge-freezers, but not its freezers, and a washing machine
      all its washing machines and washer-dryers. Solar panels affect the mains of houses 11 and 21.
if_missing: adapt
models: [mean, co, context, anyhome]
period: 60s
# REFIT's Appliance1 is channel 2.
appliances: [kettle, fridge, microwave, dishwasher, washing_machine]
tasks:
  - name: REFIT
    leave_one_out:
      - {dataset: refit, houses: [1, 2, 3, 5, 6, 7, 8, 10, 12, 13, 15, 16, 17, 19, 20, 21], lasts: 360d}
      - {dataset: refit, house: 4, lasts: 360d, channels: {fridge: 2+4}}
      - {dataset: refit, house: 9, lasts: 360d, channels: {washing_machine: 3+4}}
      - {dataset: refit, house: 11, lasts: 360d, channels: {fridge: 2+3}}
      - {dataset: refit, house: 18, lasts: 360d, channels: {fridge: 2+4, washing_machine: 5+6}}
