# Fits compositions.cpp, for benchmarks/peers/frailty.R and tests/data/frailty/peers.R; needs TMB.
load_compositions <- function(source, folder) {
  built <- file.path(folder, "compositions")
  if (!file.exists(TMB::dynlib(built))) {
    file.copy(source, folder)
    system2("Rscript", c("-e", shQuote(sprintf("TMB::compile('%s.cpp')", built))), stdout = FALSE)
  }
  invisible(dyn.load(TMB::dynlib(built)))
}

fit_compositions <- function(rows, dirichlet) {
  group <- as.integer(factor(rows$g))
  data <- list(y = as.matrix(rows[c("a", "b", "c")]), x = cbind(1, rows$x), group = group - 1)
  start <- list(
    coef = matrix(0, 2, 2), log_sd = c(0, 0), shares = 0, log_shape = rep(2, dirichlet),
    effects = matrix(0, max(group), 2)
  )
  model <- TMB::MakeADFun(data, start, random = "effects", DLL = "compositions", silent = TRUE)
  best <- nlminb(model$par, model$fn, model$gr)
  list(loglik = -best$objective, report = TMB::sdreport(model, best$par))
}
