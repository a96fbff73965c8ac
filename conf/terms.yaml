# The definition that a report gives where it first uses a term. A key is a regular expression, matched as a whole word.
# A built-in model is defined by the first line of its module's docstring.
OPM: {OPM: "occurrences per million rows. The paper drops the classes whose OPM is below a threshold."}
power windows?|windows and threshold: {Power window: "the range of power, in watts, in which an appliance is labelled as on."}
F1: {F1: "the harmonic mean of precision and recall. 1 is perfect."}
macro (F1|precision|recall): {Macro: "the unweighted mean over classes. A class is a set of appliances that are on together."}
appliance F1: {Appliance F1: "the F1 of the on state, averaged over appliances."}
TPR: {TPR: "true positive rate: the fraction of an appliance's images that are classified correctly."}
wecv: {WeCV: "weighted average confidence voting: an ensemble that weights each model's vote by its confidence."}
summary statistics: {Summary statistics: "a baseline: a random forest on nine statistics of the same readings, without images."}
mobilenet_v2|vgg16: {Backbone: "a network pretrained on photographs (mobilenet_v2, vgg16), whose features feed a trained head."}
MAE: {MAE: "mean absolute error, in watts."}
skill: {Skill: "1 - MAE / the MAE of predicting 0 W. 1 is perfect, and 0 is no better than predicting 0 W."}
RMSE: {RMSE: "root mean squared error, in watts."}
SAE: {SAE: "signal aggregate error: the absolute error in total energy, divided by the true energy."}
NDE: {NDE: "normalised disaggregation error: the square root of the summed squared error over the summed squared true power."}
MCC: {MCC: "Matthews correlation coefficient of the true and predicted on/off states."}
cells?: {Cell: "one appliance in one test house at one sampling period."}
