# The R side of benchmarks/latent.py; needs TMB, nlme, survival, jsonlite and a C++ compiler.
#
#   Rscript latent.R PEER DATA.csv FOLDER REPEATS
#
# PEER is TMB, nlme or survreg; FOLDER holds latent.cpp, which is compiled there once. Prints the
# least CPU seconds from data to estimates with standard errors, and the log likelihood.
given <- commandArgs(TRUE)
rows <- read.csv(given[2])
growth <- "age" %in% names(rows)
sink(stderr())
setwd(given[3])
if (given[1] == "TMB") {
  library(TMB)
  if (!file.exists(dynlib("latent"))) system("Rscript -e 'TMB::compile(\"latent.cpp\", \"-O2\")' 1>&2")
  dyn.load(dynlib("latent"))
}
run <- switch(given[1],
  TMB = function() {
    data <- list(growth = as.integer(growth), y = rows$y, age = c(rows$age, 0), tree = c(rows$tree, 0L))
    start <- if (growth) {
      list(theta = c(150, 600, log(300), log(c(10, 10, 10))), u = numeric(2 * max(rows$tree) + 2))
    } else {
      list(theta = numeric(3), u = numeric(nrow(rows)))
    }
    model <- MakeADFun(data, start, random = "u", DLL = "latent", silent = TRUE)
    found <- nlminb(model$par, model$fn, model$gr)
    solve(optimHess(found$par, model$fn, model$gr))
    -found$objective
  },
  survreg = function() {
    survival::survreg(survival::Surv(y, y > 0, type = "left") ~ x + z, rows, dist = "gaussian")$loglik[2]
  },
  nlme = function() {
    found <- nlme::nlme(y ~ top / (1 + exp((middle - age) / width)), rows,
      fixed = top + middle + width ~ 1, random = nlme::pdDiag(top + middle ~ 1), groups = ~tree,
      start = c(150, 600, 300)
    )
    as.numeric(logLik(found))
  }
)
calls <- if (given[1] == "survreg") 10 else 1 # The clock ticks in milliseconds.
seconds <- replicate(as.integer(given[4]), sum(system.time(for (i in 1:calls) loglik <<- run())[1:2])) / calls
sink()
cat(jsonlite::toJSON(list(seconds = min(seconds), loglik = loglik), auto_unbox = TRUE, digits = NA))
