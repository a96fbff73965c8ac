# Synonyms of each appliance type. Letter case, spaces, '_' and '-' are ignored.
synonyms:
  mains: [aggregate, main, agg, total, whole_house, whole_home, house, site, site_meter, grid, global_active]
  air_conditioner: [air_conditioning, aircon, ac]
  boiler: [gas_boiler]
  dishwasher: [dishwaser]
  electric_heater: [electric_heat, electric_space_heater, space_heater]
  fridge: [refrigerator, refridgerator]
  furnace: [furance, electric_furnace]
  lighting: [light, lights, lighting_circuit]
  microwave: [microwave_oven]
  miscellaneous: [miscellaeneous]
  oven: [electric_oven]
  router: [broadband_router, adsl_router]
  stove: [electric_stove, hob, electric_hob]
  television: [tv, primary_tv]
  tumble_dryer: [dryer, clothes_dryer]
  vacuum_cleaner: [hoover, vacuum]
  washing_machine: [washer, clothes_washer]

# Types without synonyms.
types: [audio_system, breadmaker, coffee_machine, computer, cooker, dehumidifier, electric_vehicle, fan, food_processor,
  freezer, fridge_freezer, games_console, hair_dryer, heat_pump, iron, kettle, laptop, modem, monitor, projector,
  rice_cooker, toaster, washer_dryer, water_heater]

# The fallback type when a house lacks the requested one.
stand_ins:
  fridge: fridge_freezer
  washer_dryer: washing_machine
  washing_machine: washer_dryer
