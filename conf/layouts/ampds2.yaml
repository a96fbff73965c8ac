# AMPds2: Electricity_P.csv, with the active power of every meter in watts at 60 s.
files: 'Electricity_P\.(csv|tab)(\.gz)?$'
time: UNIX_TS
timezone: America/Vancouver
mains: WHE
unit: W
ignore: [MHE, UNE]  # computed from the other columns
rename:
  CDE: tumble_dryer
  CWE: washing_machine
  DWE: dishwasher
  FGE: fridge
  FRE: furnace_fan
  HPE: heat_pump
  TVE: television
  WOE: oven
