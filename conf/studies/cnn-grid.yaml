# Which appliance an image of the mains shows: frozen CNNs and their ensembles (Energies 17, 4548, 2024).
appliances: null                 # null: those of dishwasher, fridge, htpc, kettle and washing_machine that the house has
train: [2013-01-01, 2013-10-01]  # [start, end), in UTC. Both null: the first 80% and the last 20%
test: [2013-10-01, 2014-01-01]
protocols: [paper, matched, equal, blind]  # also: blocked, transfer

backbones: [mobilenet_v2, vgg16]
heads: [1, 2]
optimizers: [adam, sgd]
learning_rates: [0.0005]
epochs: [5, 50, 100]
batch_size: 32
models: []                       # user models, trained on each backbone's features

# Keras layers by name. A dense output layer follows.
head_layers:
  1:
    - GlobalAveragePooling2D: {}
  2:
    - Conv2D: {filters: 32, kernel_size: 3, activation: relu}
    - GlobalAveragePooling2D: {}
    - Dropout: {rate: 0.2}

weights: {}          # {backbone: a directory, model.safetensors or Keras weights file}. Default: Hugging Face
precision: float32   # or bfloat16: faster on processors that support it

period: null         # null: the submeters' sampling period
on_rule: idle        # idle: above the idle level + 5 W, if there is one. zero: above 0 W, as in the paper
images: [100, 20]    # images per appliance: [training, test]
x_scale: own         # own: each run fills the width. common: one scale, so the width reveals the class
save_images: false
wecv_centre: models  # N in WeCV's 1/N is the number of models, as in the paper; or classes

equal_grid: best     # the configuration selected under `paper`, or all
blind_window: 3h
blind_windows: [500, 200]  # maximum counts: [training, test]
blind_grid: best     # the same choices as `equal_grid`
