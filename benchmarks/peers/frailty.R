# The R side of benchmarks/frailty.py; needs survival, coxme, nnet, TMB and jsonlite.
#
#   Rscript frailty.R PEER CSV FORMULA FOLDER    print CPU seconds, log likelihood and sd as JSON
#
# TMB's template is compiled once, into FOLDER, and that is not timed.
given <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(given[2], stringsAsFactors = TRUE)
suppressWarnings(suppressMessages(library(survival)))
model <- as.formula(given[3])
if (given[1] == "coxme") suppressWarnings(suppressMessages(library(coxme)))
if (given[1] == "TMB") {
  here <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
  source(file.path(here, "compositions.R"))
  load_compositions(file.path(here, "compositions.cpp"), given[4])
}
task <- switch(given[1],
  coxme = function() {
    fit <- coxme(model, rows, ties = "breslow")
    c(fit$loglik[2], sqrt(VarCorr(fit)[[1]]))
  },
  coxph = function() {
    fit <- coxph(model, rows, ties = "breslow")
    last <- fit$history[[1]]
    if (is.null(last)) c(fit$loglik[2], NA) else c(c(last$c.loglik, NA)[1], sqrt(last$theta))
  },
  nnet = {
    y <- as.matrix(rows[c("a", "b", "c")])
    ways <- sum(lfactorial(rowSums(y))) - sum(lfactorial(y))
    function() c(ways - nnet::multinom(model, rows, Hess = TRUE, trace = FALSE)$value, NA)
  },
  TMB = function() {
    fit <- fit_compositions(rows, grepl("dirichlet", given[3]))
    c(fit$loglik, exp(fit$report$par.fixed[5]))
  }
)
seconds <- c()
while (length(seconds) < 15 && sum(seconds) < 3) {
  seconds <- c(seconds, sum(system.time(value <- suppressWarnings(task()), gcFirst = FALSE)[1:2]))
}
cat(jsonlite::toJSON(c(median(seconds), as.numeric(value)), digits = 10, na = "string"))
