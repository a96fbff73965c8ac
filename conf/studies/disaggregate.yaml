# How many watts each appliance draws, from the mains alone.
models: [mean, co, seq2point, context]  # the all-zero baseline is always added
appliances: null     # null: those of `on_watts` that the house has, else all its submeters
train: null          # [start, end), in UTC. Both null: the first 80% and the last 20%
test: null
period: 60s          # or a list of them
protocols: null      # null: chronological, or transfer if a test house is named. Also: blocked
outages: gaps        # gaps: drop rows where the mains repeats its last reading. keep: train and score on them

tasks: []            # a suite of many houses, instead of the keys for one: see docs/suites.md
only: null           # the names of the tasks to run. null: all
if_missing: stop     # adapt: run what the stored data covers, and mark the affected results as not comparable
copies: null         # the stored datasets to search for houses of REDD, UK-DALE and REFIT. null: all
suite: null          # its title, version, source and notes, for the report

on_watts:            # watts at or above which an appliance is on
  kettle: auto       # auto: 30 kJ in one row (500 W at 60 s), at most 2,000 W
  microwave: auto    # the same, at most 200 W
  fridge: 50
  washing_machine: 20
  dishwasher: 10
  television: 10
default_on_watts: 10

window_rows: 99      # rows of mains around each row, for the networks and user models
training:            # of the built-in networks: see docs/models.md
  epochs: 100        # the maximum
  patience: 5        # validations without improvement before early stopping
  batch_size: null   # null: 256 windows, or 32 for a sequence-to-sequence network
  epoch_rows: null   # windows sampled between two validations. null: about a quarter of the training rows
