# Keywords that the readers recognise in column headers and file names.
# Letter case, spaces, '_', '-' and '.' are ignored. Appliance names are in appliances.yaml.

# Full headers of key columns, which identify a row's house or meter. The first meter column that varies gives the name.
house_columns: [house, house_id, house_no, house_number, home, home_id, household, household_id, building, building_id,
  dwelling, dwelling_id, site_id, customer, customer_id, dataid, lclid]
meter_columns: [entity_id, entity, statistic_id, appliance, appliance_id, appliance_name, circuit, circuit_id, sensor,
  sensor_id, sensor_name, meter, meter_id, meter_name, device, device_id, device_name, plug, plug_id, channel,
  channel_id, item_id, name, friendly_name, label, series, topic, variable, field, metric, measurement]
unit_columns: [unit, units, uom, unit_of_measurement, unit_of_measure, einheit]
# Identifiers, which are neither readings nor Unix times. A header that ends in "id", "no" or "number" is one too.
id_columns: [serial, srl, ean, ean_code, mpan, mprn, nmi, cups, prm, pdl, pod, icp, esiid, account]

# Full headers whose unit is documented, but not written. These are the UCI household's.
headers:
  global_active_power: kW
  sub_metering_1: Wh
  sub_metering_2: Wh
  sub_metering_3: Wh

# Words that name the quantity, not the meter.
generic: [power, active, act, real, apparent, aprt, watt, watts, wattage, w, p, apower, energy, consumption, consumed, usage,
  use, used, demand, load, import, imported, electric, electricity, electrical, elec, instantaneous, instant, current,
  avg, average, mean, sensor, value, values, reading, readings, state, leistung, wirkleistung, energie, verbrauch, wert,
  puissance, vermogen, potencia, fwd]
power: [power, watt, watts, wattage, w, p, apower, leistung, wirkleistung, puissance, vermogen, potencia]
apparent: [apparent, aprt]
reactive: [reactive, react, blindleistung]
energy: [energy, energie]
use: [consumption, consumed, usage, use, used, import, imported, verbrauch]
# Neither is ever the mains. "Delivered", "received" and "out" are absent: their direction differs between utilities.
generation: [solar, pv, gen, generation, generated, production, produced, inverter, photovoltaic, erzeugung, produktion,
  opwek, productie, generacion, generación, produccion, producción, produzione]
export: [returned, ret, export, exported, exports, feedin, einspeisung, netzeinspeisung, teruglevering, injectie, injection,
  surplus, excedente, excedentes, vertido, immissione]
running: [total, cumulative, counter, lifetime, today, yesterday, daily]  # marks an energy column next to a power column
surely_mains: [mains, aggregate]  # anywhere in a name
also_mains: [global, household, smartmeter, sitemeter, gesamt, hausanschluss]  # only as the entire name

# Quantities other than power. `never` matches anywhere in a name, `last_word` at its end or start unless it has a unit of power.
not_power:
  never: [reactive, react, factor, blindleistung]
  last_word: [status, state, voltage, volts, volt, vrms, current, irms, amps, intensity, frequency, freq, temperature,
    temp, humidity, pf, cost, price, rssi, linkquality, spannung]
  whole: [issues, index, id, row, table, result, notes, note, comment, tz, timezone, zone, dst, min, max, minimum,
    maximum, sum, year, month, day, hour, minute, weekday, duration, interval, interval_length]
  patterns: ['unnamed: \d+', '__index_level_\d+__', 'leg\dv']
  # Only next to the meter's power column, as in "time,W,VAR,V,A" or "time,W1,V1,A1".
  symbols: [pf, va, v, u, a, i, f, q, s, hz, var, phi, cosphi]

# Words in the names of files and directories.
house_names: [house, building, home, household, dwelling, flat, apartment, apt, haus]
time_words: [jan, feb, mar, apr, may, jun, jul, aug, sep, sept, oct, nov, dec, january, february, march, april, june,
  july, august, september, october, november, december]
end_words: [end, ending, stop, to, until, bis]

# The zone to suggest for a time zone abbreviation. Several are ambiguous, so none is used without --timezone.
zone_letters:
  BST: Europe/London
  WEST: Europe/Lisbon
  WET: Europe/Lisbon
  CET: Europe/Berlin
  CEST: Europe/Berlin
  EET: Europe/Athens
  EEST: Europe/Athens
  IST: Asia/Kolkata
  JST: Asia/Tokyo
  KST: Asia/Seoul
  AEST: Australia/Sydney
  AEDT: Australia/Sydney
  NZST: Pacific/Auckland
  NZDT: Pacific/Auckland
  EST: America/New_York
  EDT: America/New_York
  CST: America/Chicago
  CDT: America/Chicago
  MST: America/Denver
  MDT: America/Denver
  PST: America/Los_Angeles
  PDT: America/Los_Angeles
