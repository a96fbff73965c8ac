# Plegma: Clean_Dataset/House_NN/Electric_data/YYYY-MM.csv, in watts at 10 s.
files: '(House_(?P<house>\d+)/Electric_data|(?<!Environmental_data))/\d{4}-\d\d\.csv(\.gz)?$'
time: timestamp
timezone: Etc/GMT-3  # a fixed UTC+3: these zone names have the opposite sign
mains: P_agg
unit: W
gaps: missing
ignore: [V, A, issues]
