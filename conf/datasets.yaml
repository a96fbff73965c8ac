# Facts about the public datasets. CITATION.cff credits them.
# REDD and UK-DALE: each house's labels from channel 1 on, spelled as published. They identify a house.
redd:
  title: REDD
  timezone: America/New_York
  mains_ac_type: apparent
  submeter_ac_type: active
  houses:
    1: [mains, mains, oven, oven, refrigerator, dishwaser, kitchen_outlets, kitchen_outlets, lighting, washer_dryer,
      microwave, bathroom_gfi, electric_heat, stove, kitchen_outlets, kitchen_outlets, lighting, lighting,
      washer_dryer, washer_dryer]
    2: [mains, mains, kitchen_outlets, lighting, stove, microwave, washer_dryer, kitchen_outlets, refrigerator,
      dishwaser, disposal]
    3: [mains, mains, outlets_unknown, outlets_unknown, lighting, electronics, refrigerator, disposal, dishwaser,
      furance, lighting, outlets_unknown, washer_dryer, washer_dryer, lighting, microwave, lighting, smoke_alarms,
      lighting, bathroom_gfi, kitchen_outlets, kitchen_outlets]
    4: [mains, mains, lighting, furance, kitchen_outlets, outlets_unknown, washer_dryer, stove, air_conditioning,
      air_conditioning, miscellaeneous, smoke_alarms, lighting, kitchen_outlets, dishwaser, bathroom_gfi,
      bathroom_gfi, lighting, lighting, air_conditioning]
    5: [mains, mains, microwave, lighting, outlets_unknown, furance, outlets_unknown, washer_dryer, washer_dryer,
      subpanel, subpanel, electric_heat, electric_heat, lighting, outlets_unknown, bathroom_gfi, lighting,
      refrigerator, lighting, dishwaser, disposal, electronics, lighting, kitchen_outlets, kitchen_outlets,
      outdoor_outlets]
    6: [mains, mains, kitchen_outlets, washer_dryer, stove, electronics, bathroom_gfi, refrigerator, dishwaser,
      outlets_unknown, outlets_unknown, electric_heat, kitchen_outlets, lighting, air_conditioning,
      air_conditioning, air_conditioning]
ukdale:
  title: UK-DALE
  timezone: Europe/London
  mains_ac_type: apparent
  submeter_ac_type: active
  clamps: {1: [2, 3, 8, 25]}  # by house, the submeters that measure apparent power
  # By house, the plugs that its metadata says are often switched off at the socket. They read 0 W in gaps.
  switched_off: {1: [4, 10, 11, 14, 15, 19, 20, 21, 22, 27, 33, 39, 40, 41, 45, 50, 51]}
  lost_for_seconds: 120  # the plugs' `max_sample_period`: a shorter gap is lost radio packets
  houses:
    1: [aggregate, boiler, solar_thermal_pump, laptop, washing_machine, dishwasher, tv, kitchen_lights, htpc,
      kettle, toaster, fridge, microwave, lcd_office, hifi_office, breadmaker, amp_livingroom, adsl_router,
      livingroom_s_lamp, soldering_iron, gigE_&_USBhub, hoover, kitchen_dt_lamp, bedroom_ds_lamp, lighting_circuit,
      livingroom_s_lamp2, iPad_charger, subwoofer_livingroom, livingroom_lamp_tv, DAB_radio_livingroom,
      kitchen_lamp2, kitchen_phone&stereo, utilityrm_lamp, samsung_charger, bedroom_d_lamp, coffee_machine,
      kitchen_radio, bedroom_chargers, hair_dryer, straighteners, iron, gas_oven, data_logger_pc, childs_table_lamp,
      childs_ds_lamp, baby_monitor_tx, battery_charger, office_lamp1, office_lamp2, office_lamp3, office_pc,
      office_fan, LED_printer]
    2: [aggregate, laptop, monitor, speakers, server, router, server_hdd, kettle, rice_cooker, running_machine,
      laptop2, washing_machine, dish_washer, fridge, microwave, toaster, playstation, modem, cooker]
    3: [aggregate, kettle, electric_heater, laptop, projector]
    4: [aggregate, tv_dvd_digibox_lamp, kettle_radio, gas_boiler, freezer, washing_machine_microwave_breadmaker]
    5: [aggregate, stereo_speakers_bedroom, i7_desktop, hairdryer, primary_tv, 24_inch_lcd_bedroom, treadmill,
      network_attached_storage, core2_server, 24_inch_lcd, PS4, steam_iron, nespresso_pixie, atom_pc, toaster,
      home_theatre_amp, sky_hd_box, kettle, fridge_freezer, oven, electric_hob, dishwasher, microwave, washer_dryer,
      vacuum_cleaner]
# REFIT: what Appliance1 to Appliance9 measure, under the dataset's own house numbers.
# From the README of the cleaned release, which is the last of the publisher's three.
refit:
  title: REFIT
  timezone: Europe/London
  houses:
    1: [fridge, freezer, freezer, tumble_dryer, washing_machine, dishwasher, computer, television, electric_heater]
    2: [fridge_freezer, washing_machine, dishwasher, television, microwave, toaster, audio_system, kettle, fan]
    3: [toaster, fridge_freezer, freezer, tumble_dryer, dishwasher, washing_machine, television, microwave, kettle]
    4: [fridge, freezer, fridge_freezer, washing_machine, washing_machine, computer, television, microwave, kettle]
    5: [fridge_freezer, tumble_dryer, washing_machine, dishwasher, computer, television, microwave, kettle, toaster]
    6: [freezer, washing_machine, dishwasher, computer, television, microwave, kettle, toaster, computer]
    7: [fridge, freezer, freezer, tumble_dryer, washing_machine, dishwasher, television, toaster, kettle]
    8: [fridge, freezer, tumble_dryer, washing_machine, toaster, computer, television, microwave, kettle]
    9: [fridge_freezer, washer_dryer, washing_machine, dishwasher, television, microwave, kettle, audio_system,
      electric_heater]
    10: [food_processor, toaster, freezer, fridge_freezer, washing_machine, dishwasher, television, microwave,
      food_processor]
    11: [fridge, fridge_freezer, washing_machine, dishwasher, computer, microwave, kettle, router, audio_system]
    12: [fridge_freezer, television, microwave, kettle, toaster, television, unknown, unknown, unknown]
    13: [television, unknown, washing_machine, dishwasher, tumble_dryer, television, computer, microwave, kettle]
    15: [fridge_freezer, tumble_dryer, washing_machine, dishwasher, computer, television, microwave, kettle, toaster]
    16: [fridge_freezer, fridge_freezer, electric_heater, electric_heater, washing_machine, dishwasher, computer,
      television, dehumidifier]
    17: [freezer, fridge_freezer, tumble_dryer, washing_machine, computer, television, microwave, kettle,
      television]
    18: [fridge, freezer, fridge_freezer, washer_dryer, washing_machine, dishwasher, computer, television,
      microwave]
    19: [fridge_freezer, washing_machine, television, microwave, kettle, toaster, breadmaker, lamp, audio_system]
    20: [fridge, freezer, tumble_dryer, washing_machine, dishwasher, computer, television, microwave, kettle]
    21: [fridge_freezer, tumble_dryer, washing_machine, dishwasher, food_processor, television, kettle, vivarium,
      pond_pump]
  # By house and column, the labels that NILMTK's copy, the first README or release 0.1 of nilmbench have instead.
  mislabelled:
    1: {4: [washer_dryer]}
    4: {4: [tumble_dryer], 6: [washing_machine]}
    8: {3: [washer_dryer]}
    12: {2: &none [unknown, appliance], 3: *none, 4: [computer], 5: [microwave], 6: [kettle], 7: [toaster],
      8: [television]}
    # In the readings, 2 draws 1.5 kW for hours, which no freezer does, and 7 never passes 2 W.
    13: {2: [freezer], 5: *none, 6: [router, network_attached_storage], 7: [microwave]}
    15: {8: [audio_system]}  # it draws 2.8 kW for minutes
    19: {8: [games_console]}
    21: {7: *none}
  notes:
    1: "REFIT's READMEs disagree on Appliance4: a tumble dryer in the last, which is used, and a washer-dryer in the first."
    8: "REFIT's READMEs disagree on Appliance3: a dryer in the last, which is used, and a washer-dryer in the first."
    11: Solar panels affect this house's mains.
    12: >-
      REFIT's READMEs disagree on Appliance2 to 8: the kettle is Appliance4 in the last, and Appliance6 in the first.
      The last is used, as the first puts appliances on 7 and 8, which recorded nothing.
    13: >-
      REFIT's READMEs disagree on Appliance2, 5, 6 and 7. The last is used: the first has a freezer on 2, which draws
      1.5 kW.
    15: "REFIT's READMEs disagree on Appliance8: it draws 2.8 kW, so it is the last one's kettle, not the first's hi-fi."
    19: "REFIT's READMEs disagree on Appliance8: a lamp in the last, which is used, and a games console in the first."
    21: Solar panels affect this house's mains. Its kettle shares a plug with a toaster.
  clock:
    from: "2014-07-14"  # the earliest that is reported for any house
    note: >-
      From about October 2014 REFIT's times are local, not UTC, so that its summer readings are an hour late. They are
      stored as published. The mains and the appliances share the clock, so they still line up.
