# IDEAL: homeN_ROOM_SENSOR_CATEGORY_SUBTYPE.csv.gz, without a header, in UTC. Reads the mains and the plugs.
files: 'home(?P<house>\d+)_[^/]*_sensor(?P<instance>[^_/]+)_electric-(appliance_)?(?P<meter>mains(?=_electric-combined)|(?<=appliance_)[^./]+)[^/]*\.csv(\.gz)?$'
header: [time, power]
timezone: UTC
unit: W
gaps: hold  # the plugs report when their power changes
rename:
  tumbledrier: tumble_dryer
  washingmachinetumbledrier: washer_dryer
