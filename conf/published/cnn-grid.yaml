# Figures published in Energies 17(18) 4548, 2024, doi:10.3390/en17184548. They are shown only as published.
citation: >-
  An Ensemble Method for Non-Intrusive Load Monitoring (NILM) Applied to Deep Learning Approaches,
  Energies 17(18) 4548, 2024
reference: Energies 17(18) 4548, 2024
appliances: [dishwasher, fridge, htpc, kettle, washing_machine]
dates: [[2013-01-01, 2013-10-01], [2013-10-01, 2014-01-01]]
learning_rate: 0.0005

# Tables 2 and 3, by code. `rates` are the true positive rates, in the order of `appliances`.
models:
  1: {backbone: mobilenet_v2, head: 2, epochs: 50, optimizer: adam, accuracy: 0.93, rates: [0.7, 1.0, 0.95, 1.0, 1.0]}
  2: {backbone: mobilenet_v2, head: 2, epochs: 100, optimizer: adam, accuracy: 0.95, rates: [0.85, 0.95, 0.95, 1.0, 1.0]}
  3: {backbone: mobilenet_v2, head: 1, epochs: 50, optimizer: adam, accuracy: 0.91, rates: [0.65, 0.95, 0.95, 1.0, 1.0]}
  4: {backbone: mobilenet_v2, head: 1, epochs: 100, optimizer: adam, accuracy: 0.92, rates: [0.7, 0.95, 0.95, 1.0, 1.0]}
  5: {backbone: mobilenet_v2, head: 2, epochs: 50, optimizer: sgd, accuracy: 0.91, rates: [0.7, 0.95, 0.9, 1.0, 1.0]}
  6: {backbone: vgg16, head: 2, epochs: 50, optimizer: adam, accuracy: 0.95, rates: [0.85, 1.0, 0.9, 1.0, 1.0]}
  7: {backbone: vgg16, head: 2, epochs: 100, optimizer: adam, accuracy: 0.95, rates: [0.9, 0.9, 0.95, 1.0, 1.0]}
  8: {backbone: mobilenet_v2, head: 2, epochs: 5, optimizer: adam, accuracy: 0.97, rates: [0.95, 0.95, 0.95, 1.0, 1.0]}
  # The configuration of code 2 with another score, so it is run with a second seed.
  9: {backbone: mobilenet_v2, head: 2, epochs: 100, optimizer: adam, accuracy: 0.97, rates: [0.95, 0.95, 0.95, 1.0, 1.0],
      repeat: true}

# Table 4
ensembles:
  - {voting: average, codes: [1, 2, 3, 4, 6], accuracy: 0.92, rates: [0.7, 0.95, 0.95, 1.0, 1.0]}
  - {voting: average, codes: [1, 2, 6], accuracy: 0.92, rates: [0.8, 0.85, 0.95, 1.0, 1.0]}
  - {voting: average, codes: [2, 6, 7], accuracy: 0.96, rates: [1.0, 0.85, 0.95, 1.0, 1.0]}
  - {voting: wecv, codes: [6, 8, 9], accuracy: 0.97, rates: [1.0, 0.9, 0.95, 1.0, 1.0]}
  - {voting: wecv, codes: [6, 8, 9, 2, 7], accuracy: 0.98, rates: [1.0, 0.95, 0.95, 1.0, 1.0]}

table5:
  {Li et al.: 0.9306, Pan et al.: 0.98, Edmonds and Abdallah: 0.93, Wang et al.: 0.9581, Xu et al.: 0.957,
   The paper: 0.98}
