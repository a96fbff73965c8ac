# What `nilmbench download` fetches. The addresses, sizes and checksums are those that other tools record.
# docs/datasets.md states what is tested.
ukdale:
  file: ukdale.zip
  url: https://dap.ceda.ac.uk/edc/efficiency/residential/EnergyConsumption/Domestic/UK-DALE-2017/UK-DALE-FULL-disaggregated/ukdale.zip
  size: 3585155959
  checksum: md5:a870331dc3f296ae187133dc3f954df2
  licence: CC BY 4.0
  citation: >-
    J. Kelly and W. Knottenbelt, "The UK-DALE dataset, domestic appliance-level electricity demand and whole-house
    demand from five UK homes", Scientific Data 2, 150007 (2015), doi:10.1038/sdata.2015.7
refit:
  file: CLEAN_REFIT_081116.7z
  url: https://pure.strath.ac.uk/ws/portalfiles/portal/62090184/CLEAN_REFIT_081116.7z
  size: 514265481
  checksum: sha256:4dc4dde763da1c843e9d565fc68f1a63752d858980615635994d7f701fdfcc4b
  licence: CC BY 4.0
  citation: >-
    D. Murray, L. Stankovic and V. Stankovic, "An electrical load measurements dataset of United Kingdom households
    from a two-year longitudinal study", Scientific Data 4, 160122 (2017), doi:10.1038/sdata.2016.122
plegma:
  title: Plegma
  houses: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13]
  layout: plegma
  file: PlegmaDataset_Clean.7z
  url: https://pure.strath.ac.uk/ws/portalfiles/portal/180681715/PlegmaDataset_Clean.7z
  size: 301557385
  checksum: sha256:6e6726c5a815a6167a118aa86dc4258a7abebc47b2cd1f6a040999cfedf66823
  licence: CC BY 4.0
  citation: >-
    S. Athanasoulias et al., "The Plegma dataset: Domestic appliance-level and aggregate electricity demand with
    metadata from Greece", Scientific Data 11, 376 (2024), doi:10.1038/s41597-024-03208-0
