# Rscript mass_points.R FILE POINTS STARTS: flexmix's best fit, and its CPU seconds.
suppressMessages(library(flexmix))
given <- commandArgs(TRUE)
data <- read.csv(given[1])
set.seed(1)
model <- FLXMRglmfix(fixed = ~ lbase + trt + v4, family = "poisson")
seconds <- system.time(
  fit <- stepFlexmix(y ~ 1 | subject, data = data, k = as.integer(given[2]), model = model,
                     nrep = as.integer(given[3]), control = list(minprior = 0), verbose = FALSE)
)
cat(sprintf('{"seconds": %f, "loglik": %f}\n', seconds[1] + seconds[2], logLik(fit)))
