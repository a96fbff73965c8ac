# Keys that every study has.
dataset: null        # null: the stored dataset that the study was published on, or the only one
house: null          # null: the only house, or House 1
mains: null          # the site meters to use, by name. null: mains.dat if it exists, else all legs
seeds: [0]           # several seeds give a mean and an interval
metrics: []          # user metrics: functions of (y_true, y_pred)
data_hashes: {}      # the expected hash of each house's readings. A sweep's config.yaml records them

folds: 4             # protocol `blocked`: the number of time blocks in the training part
gap: 10min           # protocol `blocked`: the time excluded from training on each side of a test block

test_dataset: null   # naming another dataset or house adds the protocol `transfer`
test_house: null
transfer_dates: null # [start, end) in that house. null: all
train_houses: []     # houses of `dataset` to train on together for `transfer`. Empty: `house`

timeout: null        # for each trial, such as 10min. null: none
resources:           # of each trial
  cpus: 1
  memory_gb: null    # null: estimated from the data
  gpus: null         # for a network or a user model. null: one for a network, if the cluster has any
