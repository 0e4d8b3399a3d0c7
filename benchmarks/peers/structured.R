# The R side of benchmarks/structured.py; needs nlme, glmmTMB, TMB, jsonlite and a C++ compiler.
#
#   Rscript structured.R CASE PEER FOLDER REPEATS
#
# FOLDER holds rows.csv, edges.csv and structured.cpp, which is compiled there once. Prints the
# least CPU seconds from data to estimates with standard errors, the log likelihood and the errors.
given <- commandArgs(TRUE)
setwd(given[3])
rows <- read.csv("rows.csv")
sink(stderr())
suppressMessages(library(given[2], character.only = TRUE))
if (given[1] == "car") {
  edges <- as.matrix(read.csv("edges.csv"))
  if (!file.exists(dynlib("structured"))) system("Rscript -e 'TMB::compile(\"structured.cpp\", \"-O2\")' 1>&2")
  dyn.load(dynlib("structured"))
  W <- Matrix::sparseMatrix(c(edges), c(edges[, 2:1]), x = 1, dims = rep(nrow(rows), 2))
  ends <- scan("ends.txt", quiet = TRUE) # The range of rho is given, and not timed.
}
fixed <- follicles ~ sin_t + cos_t
run <- switch(paste(given[1], given[2]),
  "residual nlme" = function() lme(fixed, rows, ~ 1 | mare, corAR1(form = ~ visit | mare)),
  "latent nlme" = function() gls(fixed, rows, corExp(c(5, 0.2), form = ~ visit | mare, nugget = TRUE)),
  "residual glmmTMB" = function() {
    glmmTMB(follicles ~ sin_t + cos_t + (1 | mare) + ar1(0 + factor(visit) | mare), rows, dispformula = ~0, REML = TRUE)
  },
  "latent glmmTMB" = function() glmmTMB(follicles ~ sin_t + cos_t + ar1(0 + factor(visit) | mare), rows, REML = TRUE),
  "counts glmmTMB" = function() glmmTMB(follicles ~ sin_t + cos_t + ar1(0 + factor(visit) | mare), rows, poisson),
  "car TMB" = function() {
    n <- nrow(rows)
    data <- list(
      y = rows$observed, x = rows$aff, offset = log(rows$expected), W = W, ends = ends,
      identity = Matrix::sparseMatrix(1:n, 1:n, x = 1)
    )
    start <- list(theta = c(0, 0, log(0.5), 1.5), u = numeric(n))
    model <- MakeADFun(data, start, random = "u", DLL = "structured", silent = TRUE)
    found <- nlminb(model$par, model$fn, model$gr)
    list(loglik = -found$objective, se = sqrt(diag(solve(optimHess(found$par, model$fn, model$gr))))[1:2])
  }
)
seconds <- replicate(as.integer(given[4]), sum(system.time(found <<- run())[1:2]))
if (given[2] != "TMB") {
  covariance <- if (given[2] == "nlme") vcov(found) else vcov(found)$cond
  found <- list(loglik = as.numeric(logLik(found)), se = unname(sqrt(diag(covariance))))
}
sink()
cat(jsonlite::toJSON(c(list(seconds = min(seconds)), found), auto_unbox = TRUE, digits = NA))
