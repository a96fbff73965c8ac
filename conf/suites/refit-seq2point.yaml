# The REFIT houses on which seq2point's authors train, validate and test each appliance, at 8 s.
extends: disaggregate
suite:
  title: seq2point's split of REFIT
  version: 1
  source: MingjunZhong/transferNILM at 3e38608 (dataset_management/refit/create_dataset.py)
  notes:
    - The source takes each file's rows as they come, about 8 s apart, and its windows cross gaps and run from one
      house into the next. We take means over 8 s, and no window crosses a gap.
    - Its network has a window of 599 rows and trains for up to 50 epochs in batches of 1,000, with a patience of 5.
      `seq2point` gets these settings, but our epoch is a quarter of the training rows.
    - The repository holds no scores, so none is shown as published.
    - REFIT fills its outages with the last reading. The source trains and scores on those rows, so this suite does
      too, through its key `outages`. “Data” gives their hours. Other suites treat them as gaps.
if_missing: adapt
outages: keep
models: [mean, co, context]
period: 8s
on_watts: {fridge: 50, washing_machine: 20, microwave: 200, dishwasher: 10, kettle: 2000}
window_rows: 599
training: {epochs: 50, batch_size: 1000, patience: 5, learning_rate: 0.001}
# Appliance1 is channel 2.
tasks:
  - name: kettle
    appliances: [kettle]
    train:
      - {dataset: refit, house: 3, lasts: 360d, channels: {kettle: 10}}
      - {dataset: refit, house: 4, lasts: 360d, channels: {kettle: 10}}
      - {dataset: refit, house: 6, lasts: 360d, channels: {kettle: 8}}
      - {dataset: refit, house: 7, lasts: 360d, channels: {kettle: 10}}
      - {dataset: refit, house: 8, lasts: 360d, channels: {kettle: 10}}
      - {dataset: refit, house: 9, lasts: 360d, channels: {kettle: 8}}
      - {dataset: refit, house: 12, lasts: 360d, channels: {kettle: 5}}
      - {dataset: refit, house: 13, lasts: 360d, channels: {kettle: 10}}
      - {dataset: refit, house: 19, lasts: 360d, channels: {kettle: 6}}
      - {dataset: refit, house: 20, lasts: 360d, channels: {kettle: 10}}
    validate:
      - {dataset: refit, house: 5, lasts: 360d, channels: {kettle: 9}}
    test:
      - {dataset: refit, house: 2, lasts: 360d, channels: {kettle: 9}}
    differs:
      kettle: the source trains on House 12's Appliance6, which REFIT's last README calls a television

  - name: microwave
    appliances: [microwave]
    train:
      - {dataset: refit, house: 10, lasts: 360d, channels: {microwave: 9}}
      - {dataset: refit, house: 12, lasts: 360d, channels: {microwave: 4}}
      - {dataset: refit, house: 19, lasts: 360d, channels: {microwave: 5}}
    validate:
      - {dataset: refit, house: 17, lasts: 360d, channels: {microwave: 8}}
    test:
      - {dataset: refit, house: 4, lasts: 360d, channels: {microwave: 9}}

  - name: fridge
    appliances: [fridge]
    train:
      - {dataset: refit, house: 2, lasts: 360d, channels: {fridge: 2}}
      - {dataset: refit, house: 5, lasts: 360d, channels: {fridge: 2}}
      - {dataset: refit, house: 9, lasts: 360d, channels: {fridge: 2}}
    validate:
      - {dataset: refit, house: 12, lasts: 360d, channels: {fridge: 2}}
    test:
      - {dataset: refit, house: 15, lasts: 360d, channels: {fridge: 2}}

  - name: dishwasher
    appliances: [dishwasher]
    train:
      - {dataset: refit, house: 5, lasts: 360d, channels: {dishwasher: 5}}
      - {dataset: refit, house: 7, lasts: 360d, channels: {dishwasher: 7}}
      - {dataset: refit, house: 9, lasts: 360d, channels: {dishwasher: 5}}
      - {dataset: refit, house: 13, lasts: 360d, channels: {dishwasher: 5}}
      - {dataset: refit, house: 16, lasts: 360d, channels: {dishwasher: 7}}
    validate:
      - {dataset: refit, house: 18, lasts: 360d, channels: {dishwasher: 7}}
    test:
      - {dataset: refit, house: 20, lasts: 360d, channels: {dishwasher: 6}}

  - name: washing machine
    appliances: [washing_machine]
    train:
      - {dataset: refit, house: 2, lasts: 360d, channels: {washing_machine: 3}}
      - {dataset: refit, house: 5, lasts: 360d, channels: {washing_machine: 4}}
      - {dataset: refit, house: 7, lasts: 360d, channels: {washing_machine: 6}}
      - {dataset: refit, house: 9, lasts: 360d, channels: {washing_machine: 4}}
      - {dataset: refit, house: 15, lasts: 360d, channels: {washing_machine: 4}}
      - {dataset: refit, house: 16, lasts: 360d, channels: {washing_machine: 6}}
      - {dataset: refit, house: 17, lasts: 360d, channels: {washing_machine: 5}}
    validate:
      - {dataset: refit, house: 18, lasts: 360d, channels: {washing_machine: 6}}
    test:
      - {dataset: refit, house: 8, lasts: 360d, channels: {washing_machine: 5}}
