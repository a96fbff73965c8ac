# UK-DALE House 2 as an unseen home: NILMFormer's task, and TPNILM's with its own scoring.
extends: disaggregate
suite:
  title: UK-DALE House 2, unseen
  version: 1
  source: adrienpetralia/NILMFormer at 7bc04429 and lmssdd/TPNILM at e2d8a76f
  notes:
    - NILMFormer zeroes readings under 5 W, clips them at 6,000 W and drops the windows that have a gap. TPNILM zeroes
      those under 10 W, clips each appliance and scores gaps as 0 W. We take the readings as they are, and score the
      rows that have both the mains and the appliance.
    - NILMFormer trains with an appliance at 0 W in a house that has no label of that exact name. We leave such a
      house out for that appliance, and use House 5's fridge-freezer and washer-dryer.
    - NILMFormer validates on a random fifth of its training windows. Each of its figures here is the best of five
      window lengths on the test house, which favours it. Its F1 has other rules for states, and is not shown.
    - TPNILM trains on the first 80% of its dates in houses 1 and 5, and validates on the next 10%. Its MAE uses the
      test house's mean power, and is not shown. Its models predict states, and ours watts.
if_missing: adapt
models: [mean, co, context, anyhome]
period: 60s
seeds: [0, 1, 2]
on_watts: {fridge: 50, washing_machine: 20, microwave: 200, dishwasher: 10, kettle: 2000}
# Both sources read channel 1, not mains.dat. NILMFormer's dates are the whole of each house in the 2017 release.
tasks:
  - name: NILMFormer split
    appliances: [kettle, dishwasher, washing_machine, microwave, fridge]
    train:
      - {dataset: ukdale, house: 1, mains: 1, dates: [2012-11-09, 2017-04-27]}
      - {dataset: ukdale, house: 3, mains: 1, dates: [2013-02-27, 2013-04-09]}
      - dataset: ukdale
        house: 4
        mains: 1
        dates: [2013-03-09, 2013-10-02]
        channels: {washing_machine: null, microwave: null}
      - {dataset: ukdale, house: 5, mains: 1, dates: [2014-06-29, 2014-11-14]}
    test:
      - {dataset: ukdale, house: 2, mains: 1, dates: [2013-02-17, 2013-10-11], min_coverage: 0.4}
    published:
      - source: NILMFormer's results file, the best of five window lengths for each appliance
        period: 60s
        metric: mae
        appliances: [kettle, dishwasher, washing_machine, microwave, fridge]
        models:
          NILMFormer: [9.648, 17.318, 10.060, 7.686, 25.214]
          BERT4NILM: [10.959, 32.160, 16.363, 8.716, 25.628]
          STNILM: [9.831, 31.218, 21.423, 8.921, 36.877]
          BiGRU: [9.815, 21.055, 18.992, 12.370, 36.661]
          Energformer: [10.129, 38.808, 25.339, 8.991, 26.516]
          FCN: [17.446, 39.830, 24.874, 14.635, 25.787]
          UNet NILM: [16.204, 36.385, 22.681, 13.774, 23.298]
          TSILNet: [18.940, 38.677, 28.498, 15.474, 24.644]
          BiLSTM: [18.986, 35.956, 28.645, 15.604, 24.624]
          DiffNILM: [15.322, 59.171, 34.822, 16.674, 28.823]
          DAResNet: [38.795, 47.979, 35.928, 23.469, 33.791]

  - name: TPNILM split
    appliances: [fridge, dishwasher, washing_machine]
    runs:
      fridge: {bridge: 1min, drop: 1min}
      dishwasher: {bridge: 30min, drop: 30min}
      washing_machine: {bridge: 3min, drop: 30min}
    train:
      - {dataset: ukdale, house: 1, mains: 1, dates: [2013-04-12, 2014-08-14 14:24]}
      - {dataset: ukdale, house: 5, mains: 1, dates: [2014-06-29, 2014-08-19 08:05]}
    validate:
      - {dataset: ukdale, house: 1, mains: 1, dates: [2014-08-14 14:24, 2014-10-14 19:12]}
      - {dataset: ukdale, house: 5, mains: 1, dates: [2014-08-19 08:05, 2014-08-25 16:02]}
    test:
      - {dataset: ukdale, house: 2, mains: 1, dates: [2013-05-22, 2013-10-03 06:16]}
    published:
      - source: TPNILM's notebook, the mean of 20 trainings
        period: 60s
        metric: f1
        appliances: [fridge, dishwasher, washing_machine]
        models:
          TPNILM: [0.871, 0.809, 0.863]
