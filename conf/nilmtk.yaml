# Mappings for reading and writing NILMTK's files. They are from NILM Metadata, and from the metadata of
# REDD's converter and of UK-DALE.

# Datasets that NILMTK's converter leaves in another unit than watts, by the name in their metadata.
units:
  smart: kW

# NILM Metadata's appliance types, each with the other labels and types of ours that mean it. Anything else is exported
# as "unknown", and keeps its label.
types:
  active speaker: [speakers, stereo_speakers_bedroom]
  active subwoofer: [subwoofer_livingroom]
  air conditioner: []
  audio amplifier: [amp_livingroom, home_theatre_amp]
  audio system: [hifi_office]
  baby monitor: [baby_monitor_tx]
  boiler: []
  breadmaker: []
  broadband router: [router]
  CE appliance: [electronics]
  charger: [battery_charger]
  clothes iron: [iron, steam_iron]
  coffee maker: [coffee_machine, nespresso_pixie]
  computer: [server, data_logger_pc]
  computer monitor: [monitor, lcd_office, 24_inch_lcd, 24_inch_lcd_bedroom]
  cooker: []
  dehumidifier: []
  desktop computer: [office_pc, i7_desktop, atom_pc]
  dish washer: []
  electric furnace: [furnace]
  electric oven: []
  electric space heater: [electric_heater]
  electric stove: [electric_hob]
  electric vehicle: []
  electric water heating appliance: [water_heater]
  external hard disk: [server_hdd]
  fan: [office_fan]
  food processor: []
  freezer: []
  fridge: []
  fridge freezer: []
  games console: [playstation, PS4]
  hair dryer: []
  hair straighteners: [straighteners]
  heat pump: []
  HTPC: []
  kettle: []
  laptop computer: [laptop, laptop2]
  light: [lighting, lamp, kitchen_lights, livingroom_s_lamp, livingroom_s_lamp2, livingroom_lamp_tv, kitchen_dt_lamp,
    kitchen_lamp2, bedroom_ds_lamp, bedroom_d_lamp, utilityrm_lamp, childs_table_lamp, childs_ds_lamp, office_lamp1,
    office_lamp2, office_lamp3]
  microwave: []
  mobile phone charger: [samsung_charger]
  modem: []
  network attached storage: []
  oven: [gas_oven]
  pond pump: []
  printer: [LED_printer]
  projector: []
  radio: [DAB_radio_livingroom, kitchen_radio]
  rice cooker: []
  running machine: [treadmill]
  server computer: [core2_server]
  set top box: [sky_hd_box]
  smoke alarm: [smoke_alarms]
  sockets: [kitchen_outlets, outdoor_outlets, outlets_unknown]
  solar thermal pumping station: [solar_thermal_pump]
  soldering iron: []
  stove: []
  subpanel: []
  tablet computer charger: [iPad_charger]
  television: []
  toaster: []
  tumble dryer: []
  vacuum cleaner: []
  washer dryer: []
  washing machine: []
  waste disposal unit: [disposal]

# Labels of meters that measure several appliances, the dominant one first.
shared:
  bedroom_chargers: [mobile phone charger, baby monitor, radio]
  gigE_&_USBhub: [ethernet switch, USB hub]
  kettle_radio: [kettle, radio]
  kitchen_phone&stereo: [wireless phone charger, audio system]
  tv_dvd_digibox_lamp: [television, DVD player, set top box, light]
  washing_machine_microwave_breadmaker: [washing machine, microwave, breadmaker]

# What a public house's labels omit, by channel: a more specific type, the two legs of one appliance, and the
# upstream submeter.
houses:
  redd:
    1: {types: {3: electric oven, 4: electric oven, 14: electric stove, 19: unknown}, legs: [[3, 4], [10, 20]]}
    2: {types: {5: electric stove}}
    3: {legs: [[13, 14]]}
    4: {types: {8: electric stove}, legs: [[9, 10]]}
    5: {legs: [[8, 9], [12, 13]]}
    6: {types: {5: electric stove, 15: air handling unit}, legs: [[16, 17]]}
  ukdale:
    1: {types: {5: washer dryer, 12: fridge freezer}, submeter_of: {8: 25}}
    5: {types: {20: electric oven}}
