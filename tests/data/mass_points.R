# Writes mass_points.json: the best of 40 starts of flexmix, run from this folder.
library(flexmix)
set.seed(1)
best <- function(formula, fixed, data, k, family) {
  model <- FLXMRglmfix(fixed = fixed, family = family, varFix = family == "gaussian")
  control <- list(tolerance = 1e-12, iter.max = 5000, minprior = 0)
  fit <- stepFlexmix(formula, data = data, k = k, nrep = 40, model = model, control = control,
                     verbose = FALSE)
  sprintf('{"loglik": %.6f, "probability": [%s]}', logLik(fit), toString(round(sort(prior(fit)), 5)))
}
cbpp <- read.csv("../../marglik/interface/data/cbpp.csv")
epil <- read.csv("mixed/epil.csv")
cat(sprintf('{"cbpp": %s,\n "epil": %s}\n',
  best(cbind(incidence, size - incidence) ~ 1 | herd, ~ period, cbpp, 2, "binomial"),
  best(y ~ 1 | subject, ~ lbase + trt + v4, epil, 4, "poisson")), file = "mass_points.json")
