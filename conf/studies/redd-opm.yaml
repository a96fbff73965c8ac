# Which appliances are on, row by row: power windows and the OPM threshold (Energies 14, 7609, 2021).
models: [CART, ET, KNN, KNN-CB, LDA, NB, RF, context]
protocols: [paper, paper-no-time, shuffled, chronological]  # also: blocked, transfer
window: [false, true]
thresholds: [0, 5, 10, 15, 20, 25, 30, 35, 40, 45, 50]  # minimum rows per class; or per million, as in `123 opm`
features: auto       # the mains, and under `paper` the timestamp too. mains or mains+time: under every protocol
forest: nilmbench    # or sklearn: scikit-learn's slower implementations of all seven classifiers

# published: Table 3 on REDD House 1, with its bounds excluded. auto: derived from the training part.
# Or {channel: [lower, upper]} in watts, bounds included, which override the published ones.
windows: published
default_window: [20, null]  # for a channel without one. null: no upper bound

channels: null       # names, or sums such as oven_3+oven_4. null: the submeters that cover 80% of the mains
dates: null          # [start, end), in UTC. null: all
period: null         # null: the shared timestamps, or a grid if the channels' timestamps differ
shuffled_variants: table  # under paper-no-time and shuffled: Table 4's two variants, or all
