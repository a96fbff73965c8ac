# The smoke runs of NILMBench2026's live board: the fridge of REDD House 1, after 66 hours of training.
extends: disaggregate
suite:
  title: The smoke runs of the NILMBench2026 board
  version: 2
  source: nilmtk/nilmbench at 88517ce4 (configs/tasks.toml and leaderboard.csv)
  notes:
    - Every figure on the board is a smoke run (`scope=smoke`), which its page says supports no benchmark claim. This
      suite checks that our rows and scores agree with the board's, and does not rank our models against its models.
    - The board trains and tests on at most the first 3,960 rows at 60 s, or 264 at 15 minutes, that have both the
      mains and the fridge. Its networks train for 3 epochs, in batches of 128, at a rate of 0.001.
    - The source cuts gaps out, so its windows cross them. Ours do not.
    - Our networks are our own, and all get a window of 299 rows. The board's DAE and BERT have 99, and at 15 minutes
      its windows are 19 to 99 rows. `context` and `anyhome` train by their own rules.
if_missing: adapt
models: [mean, co, context, anyhome]
period: 60s  # the board also has 15min
seeds: [10, 20, 42]
appliances: [fridge]
on_watts: {fridge: 50}
window_rows: 299
training: {epochs: 3, batch_size: 128, learning_rate: 0.001, epoch_rows: 3960}
tasks:
  - name: T1 REDD
    train:
      - {dataset: redd, house: 1, dates: [2011-04-18 10:00-04:00, 2011-05-17 10:00-04:00], first: 66h, min_coverage: 0.95}
    test:  # the original has 62% of the 66 hours
      - {dataset: redd, house: 1, dates: [2011-05-17 10:00-04:00, 2011-05-24 10:00-04:00], first: 66h, min_coverage: 0.6}
    published:
      - source: NILMBench2026's live board of smoke runs, the mean of three seeds
        scope: smoke
        period: 60s
        metric: mae
        appliances: [fridge]
        models: {NILMFormer: 48.09, Seq2Point: 49.14, DAE: 49.81, WindowGRU: 50.48, ResidualMoE: 50.66,
          TorchAFHMM: 52.70, Seq2Seq: 53.19, TimesNet: 53.54, PatchTST: 56.40, SGN: 56.58, ModernTCN: 56.62,
          NILMMoE: 56.90, MSDC: 58.33, TCN: 58.76, ResNet: 59.02, ResNetClassification: 63.85,
          RNNAttentionClassification: 64.56, FeatureMLP: 69.32, BERT: 73.75, DLinear: 75.92, RNNAttention: 77.13,
          Mean: 77.21, Reformer: 77.45, RNN: 77.53, TSMixer: 79.75, HSMM: 79.82, ConvLSTM: 82.83}
      - source: NILMBench2026's live board of smoke runs, the mean of three seeds
        scope: smoke
        period: 60s
        metric: f1
        appliances: [fridge]
        models: {NILMFormer: 0.628, Seq2Point: 0.739, DAE: 0.710, WindowGRU: 0.697, ResidualMoE: 0.755,
          TorchAFHMM: 0.627, Seq2Seq: 0.721, TimesNet: 0.728, PatchTST: 0.652, SGN: 0.636, ModernTCN: 0.659,
          NILMMoE: 0.707, MSDC: 0.684, TCN: 0.687, ResNet: 0.641, ResNetClassification: 0.000,
          RNNAttentionClassification: 0.000, FeatureMLP: 0.558, BERT: 0.471, DLinear: 0.570, RNNAttention: 0.477,
          Mean: 0.480, Reformer: 0.480, RNN: 0.430, TSMixer: 0.504, HSMM: 0.358, ConvLSTM: 0.231}
      - source: NILMBench2026's live board of smoke runs, the mean of three seeds
        scope: smoke
        period: 15min
        metric: mae
        appliances: [fridge]
        models: {ResidualMoE: 51.17, TimesNet: 52.50, NILMMoE: 59.20, ResNetClassification: 61.03,
          RNNAttentionClassification: 61.18, NILMFormer: 61.95, SGN: 62.17, PatchTST: 62.21, Seq2Seq: 64.28,
          MSDC: 64.33, BERT: 64.69, ResNet: 65.10, ConvLSTM: 65.17, Mean: 65.41, DAE: 65.47, RNNAttention: 65.67,
          Seq2Point: 65.84, RNN: 66.46, HSMM: 66.91, ModernTCN: 67.35, WindowGRU: 71.77, DLinear: 74.19, TCN: 77.22,
          TSMixer: 138.48, Reformer: 189.68}
      - source: NILMBench2026's live board of smoke runs, the mean of three seeds
        scope: smoke
        period: 15min
        metric: f1
        appliances: [fridge]
        models: {ResidualMoE: 0.715, TimesNet: 0.667, NILMMoE: 0.586, ResNetClassification: 0.010,
          RNNAttentionClassification: 0.000, NILMFormer: 0.557, SGN: 0.410, PatchTST: 0.559, Seq2Seq: 0.258,
          MSDC: 0.605, BERT: 0.526, ResNet: 0.564, ConvLSTM: 0.538, Mean: 0.571, DAE: 0.503, RNNAttention: 0.449,
          Seq2Point: 0.593, RNN: 0.508, HSMM: 0.571, ModernTCN: 0.474, WindowGRU: 0.572, DLinear: 0.518, TCN: 0.540,
          TSMixer: 0.481, Reformer: 0.190}
