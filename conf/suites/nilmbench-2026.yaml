# NILMBench2026's eight tasks at two periods: within a house (T1), across houses (T2) and across datasets (T3).
extends: disaggregate
suite:
  title: NILMBench2026
  version: 2
  source: nilmtk/nilmbench at 88517ce4 (the corrected tasks of configs/tasks.toml, and paper.html)
  notes:
    - The published figures are those of the paper, which ran earlier forms of these tasks. Those scored only the rows
      that have all the appliances, and trained T1 UK-DALE for a day less. So they are marked as historical, and the
      results beside them as not comparable.
    - The paper's F1 took 10 W as on for every appliance. Ours has the thresholds of the corrected tasks, so no
      published F1 is shown.
    - The source cuts gaps out, so its windows cross them. Ours do not.
    - Our networks are our own, with our default window and training.
    - An appliance is the meters that NILMTK selects for it. So a fridge includes the freezers, UK-DALE House 4's
      kettle includes a radio, and its washing machine and microwave are the same meter.
    - REDD House 1's washer also includes channel 19, which NILMTK leaves out. It averages under 0.01 W.
    - REFIT fills its outages with the last reading. The source trains and scores on those rows, so this suite does
      too, through its key `outages`. “Data” gives their hours. Other suites treat them as gaps.
if_missing: adapt
outages: keep
models: [mean, co, context, anyhome]
period: [60s, 15min]
seeds: [10, 20, 42]
on_watts: {fridge: 50, washing_machine: 20, microwave: 200, dishwasher: 10, kettle: 2000, television: 10}
# The original REDD 1 has readings in 24% of T1's test week.
# Dates are local. UK-DALE's mains.dat is channel 54 of House 1 and 20 of House 2. REFIT's Appliance1 is channel 2.
tasks:
  - name: T1 REDD
    appliances: [fridge, washing_machine, microwave, dishwasher]
    train: {dataset: redd, house: 1, dates: [2011-04-18 10:00-04:00, 2011-05-17 10:00-04:00]}
    test: {dataset: redd, house: 1, dates: [2011-05-17 10:00-04:00, 2011-05-24 10:00-04:00], min_coverage: 0.23}

  - name: T1 UK-DALE
    appliances: [fridge, washing_machine, microwave, kettle]
    train: {dataset: ukdale, house: 1, mains: 54, dates: [2013-04-01 00:00+01:00, 2013-05-01 00:00+01:00]}
    test: {dataset: ukdale, house: 1, mains: 54, dates: [2013-05-20 00:00+01:00, 2013-05-27 00:00+01:00]}
    published:
      - source: NILMBench2026's paper
        scope: historical
        period: 60s
        metric: mae
        appliances: [fridge, washing_machine, microwave, kettle]
        models:
          Mean: [42.91, 49.44, 11.21, 34.50]
          ConvLSTM: [13.82, 6.38, 7.14, 8.77]
          Reformer: [34.97, 13.16, 10.03, 14.95]
          TCN: [17.39, 9.72, 7.14, 10.14]
          MSDC: [15.53, 4.07, 6.46, 7.66]
          NILMFormer: [14.23, 3.01, 4.72, 5.75]
          WindowGRU: [20.74, 15.16, 7.99, 12.54]
          RNN Att.: [16.41, 19.83, 10.54, 45.89]
          Seq2Seq: [21.48, 8.50, 6.09, 7.62]
          Seq2Point: [13.99, 4.19, 5.28, 6.40]
          RNN: [22.20, 16.11, 9.90, 28.83]
          ResNet: [22.48, 11.88, 7.27, 7.73]
          ResNet Cl.: [22.29, 14.99, 5.84, 17.54]
          DAE: [25.14, 10.87, 8.43, 9.12]
          BERT: [24.06, 31.83, 12.21, 32.60]
          RNN Att. Cl.: [13.48, 15.27, 5.99, 10.83]
      - source: NILMBench2026's paper
        scope: historical
        period: 15min
        metric: mae
        appliances: [fridge, washing_machine, microwave, kettle]
        models:
          Mean: [32.09, 49.28, 10.75, 32.73]
          ConvLSTM: [25.50, 13.55, 8.70, 19.40]
          Reformer: [25.71, 20.83, 11.15, 20.82]
          TCN: [24.43, 18.18, 9.05, 20.78]
          MSDC: [21.50, 17.46, 6.27, 13.46]
          NILMFormer: [24.46, 8.96, 7.28, 21.00]
          WindowGRU: [25.17, 23.49, 8.53, 23.44]
          RNN Att.: [32.01, 21.33, 11.18, 30.60]
          Seq2Seq: [31.60, 24.60, 9.87, 28.46]
          Seq2Point: [25.62, 13.62, 9.36, 21.43]
          RNN: [32.03, 26.36, 10.12, 29.56]
          ResNet: [31.86, 21.25, 10.77, 30.45]
          ResNet Cl.: [31.98, 18.66, 5.10, 17.70]
          DAE: [29.73, 26.16, 10.68, 27.36]
          BERT: [32.45, 57.90, 12.75, 33.99]
          RNN Att. Cl.: [32.02, 18.62, 6.50, 23.72]

  - name: T1 REFIT
    appliances: [fridge, washing_machine, television, dishwasher]
    train:
      - {dataset: refit, house: 1, channels: {fridge: 2+3+4}, dates: [2014-04-01 00:00+01:00, 2014-05-01 00:00+01:00]}
    test:
      - {dataset: refit, house: 1, channels: {fridge: 2+3+4}, dates: [2014-05-01 00:00+01:00, 2014-05-08 00:00+01:00]}
    differs:
      washing_machine: the source adds Appliance4, which REFIT's last README calls a tumble dryer

  - name: T2 REDD
    appliances: [fridge, washing_machine, dishwasher]
    train: {dataset: redd, houses: [1, 2, 3], dates: [2011-04-18 10:00-04:00, 2011-04-28 10:00-04:00]}
    test: {dataset: redd, house: 6, dates: [2011-05-23 00:00-04:00, 2011-05-30 00:00-04:00]}

  - name: T2 UK-DALE
    appliances: [fridge, washing_machine, microwave, kettle]
    train:
      - {dataset: ukdale, house: 1, mains: 54, dates: [2013-06-01 00:00+01:00, 2013-06-15 00:00+01:00]}
      - {dataset: ukdale, house: 2, mains: 20, dates: [2013-06-01 00:00+01:00, 2013-06-15 00:00+01:00]}
    test:
      - dataset: ukdale
        house: 4
        dates: [2013-06-01 00:00+01:00, 2013-06-07 00:00+01:00]
        channels: {fridge: 5, kettle: 3, washing_machine: 6, microwave: 6}
    published:
      - source: NILMBench2026's paper
        scope: historical
        period: 60s
        metric: mae
        appliances: [fridge, washing_machine, microwave, kettle]
        models:
          Mean: [43.60, 31.88, 22.96, 37.86]
          ConvLSTM: [20.32, 36.77, 23.48, 29.20]
          Reformer: [43.60, 29.02, 21.83, 12.81]
          TCN: [18.99, 28.94, 22.83, 12.60]
          MSDC: [23.09, 23.76, 19.41, 10.67]
          NILMFormer: [18.08, 14.53, 17.39, 11.67]
          WindowGRU: [22.99, 26.68, 27.14, 18.49]
          RNN Att.: [21.67, 29.91, 25.36, 31.88]
          Seq2Seq: [26.70, 31.04, 19.70, 12.67]
          Seq2Point: [20.06, 23.64, 19.98, 10.05]
          RNN: [43.92, 25.87, 23.32, 42.00]
          ResNet: [27.66, 20.39, 22.27, 10.33]
          ResNet Cl.: [24.66, 31.54, 16.18, 18.06]
          DAE: [26.34, 31.72, 20.55, 11.11]
          BERT: [29.85, 25.34, 18.59, 21.17]
          RNN Att. Cl.: [17.96, 36.91, 20.10, 12.28]

  - name: T2 REFIT
    appliances: [television, washing_machine, microwave, kettle]
    train: {dataset: refit, houses: [2, 3], dates: [2014-05-01 00:00+01:00, 2014-05-30 00:00+01:00]}
    test: {dataset: refit, house: 4, dates: [2014-05-01 00:00+01:00, 2014-05-05 00:00+01:00]}
    differs:
      washing_machine: the source has House 4's computer in place of one of its two washing machines

  - name: T3 REDD to REFIT
    appliances: [fridge, washing_machine, dishwasher]
    train: {dataset: redd, houses: [1, 2, 3], dates: [2011-04-18 10:00-04:00, 2011-04-28 10:00-04:00]}
    test: {dataset: refit, house: 2, dates: [2014-05-01 00:00+01:00, 2014-05-07 00:00+01:00]}
    published:
      - source: NILMBench2026's paper
        scope: historical
        period: 60s
        metric: mae
        appliances: [fridge, washing_machine, dishwasher]
        models:
          Mean: [47.07, 47.29, 72.03]
          ConvLSTM: [32.30, 22.99, 62.20]
          Reformer: [27.84, 36.83, 62.05]
          TCN: [29.93, 69.28, 61.27]
          NILMFormer: [38.68, 18.71, 63.37]
          WindowGRU: [35.02, 45.51, 62.82]
          RNN Att.: [28.68, 48.51, 61.67]
          Seq2Seq: [30.45, 61.01, 61.49]
          Seq2Point: [34.72, 33.87, 61.41]
          RNN: [32.02, 41.01, 62.17]
          ResNet: [26.06, 56.22, 61.94]
          ResNet Cl.: [30.69, 66.82, 61.58]
          DAE: [26.19, 65.38, 62.25]
          BERT: [35.38, 21.90, 99.83]
          RNN Att. Cl.: [31.45, 57.62, 61.40]

  - name: T3 REFIT to REDD
    appliances: [fridge, washing_machine, dishwasher]
    train:
      - {dataset: refit, houses: [2, 5], dates: [2014-04-01 00:00+01:00, 2014-04-30 00:00+01:00]}
      - {dataset: refit, house: 6, channels: {fridge: 2}, dates: [2014-04-01 00:00+01:00, 2014-04-30 00:00+01:00]}
    test: {dataset: redd, house: 1, dates: [2011-05-01 00:00-04:00, 2011-05-07 00:00-04:00]}
