# Writes visits.csv, counts.csv and peers.json. Run it in this folder; it needs survival, coxme,
# nnet, TMB and jsonlite.
suppressMessages({library(survival); library(coxme)})
set.seed(1)
n <- 240
visits <- data.frame(
  x = round(rnorm(n), 2), f = sample(c("p", "q", "r"), n, TRUE), s = sample(c("u", "v"), n, TRUE),
  g = rep(1:30, 8), h = sample(12, n, TRUE), w = round(runif(n, 0.5, 3), 1), o = round(runif(n), 1),
  start = sample(0:6, n, TRUE)
)
eta <- with(visits, (0.5 + rnorm(30, 0, 0.6)[g]) * x + rnorm(30, 0, 0.7)[g] + rnorm(12, 0, 0.5)[h])
wait <- rexp(n, exp(eta) / 10)
end <- rexp(n, 1 / 25)
visits$stop <- visits$start + ceiling(pmin(wait, end))
visits$status <- as.integer(wait < end)
write.csv(visits, "visits.csv", row.names = FALSE, quote = FALSE)

new <- data.frame(x = c(-1, 0.5), f = c("r", "p"), s = c("v", "u"), o = 0)
times <- c(4, 9.5, 20)
plain <- function(formula, ties, weights = NULL) {
  visits$used <- if (is.null(weights)) rep(1, n) else visits[[weights]]
  fit <- coxph(as.formula(formula), visits, used, ties = ties, robust = FALSE, model = TRUE,
               control = coxph.control(eps = 1e-12, toler.chol = 1e-14))
  curves <- summary(survfit(fit, new, conf.type = "log-log"), times)
  flat <- function(values) as.vector(values)
  list(
    formula = formula, ties = ties, weights = weights, coef = as.list(coef(fit)),
    se = sqrt(diag(vcov(fit))), loglik = fit$loglik[2], martingale = unname(residuals(fit))[1:9],
    deviance = unname(residuals(fit, "deviance"))[1:9],
    curves = lapply(setNames(curves[c("surv", "std.err", "lower")], c("estimate", "se", "lower")), flat)
  )
}
frail <- function(formula, ties) {
  exact <- coxme.control(eps = 1e-12, toler.chol = 1e-14, sparse = c(1e6, 0))
  fit <- coxme(as.formula(formula), visits, ties = ties, control = exact)
  variances <- lapply(VarCorr(fit), function(v) sqrt(if (is.matrix(v)) diag(v) else v))
  list(
    formula = formula, ties = ties, coef = as.list(fixef(fit)), se = sqrt(diag(as.matrix(vcov(fit)))),
    loglik = unname(fit$loglik[2]), sd = unname(unlist(variances))
  )
}

counts <- data.frame(x = round(rnorm(150), 2), g = rep(1:25, 6))
odds <- with(counts, exp(cbind(0, 0.5 + x, -0.3 - x / 2) + matrix(rnorm(75, 0, 0.6), 25)[g, ]))
draw <- function(o) rmultinom(1, sample(5:30, 1), rgamma(3, 12 * o / sum(o)))
counts[c("a", "b", "c")] <- t(apply(odds, 1, draw))
write.csv(counts, "counts.csv", row.names = FALSE)
source("../../../benchmarks/peers/compositions.R")
load_compositions("../../../benchmarks/peers/compositions.cpp", tempdir())
mixed <- function(dirichlet) {
  fit <- fit_compositions(counts, dirichlet)
  p <- unname(fit$report$par.fixed)
  list(
    loglik = fit$loglik, coef = p[1:4], se = unname(sqrt(diag(fit$report$cov.fixed)))[1:4],
    others = c(exp(p[5:6]), p[7] / sqrt(1 + p[7]^2), exp(p[-(1:7)]))
  )
}
kidney$female <- kidney$sex - 1
kidney$disease <- factor(as.character(kidney$disease))
net <- nnet::multinom(disease ~ age + female, kidney, reltol = 1e-15, maxit = 1000, trace = FALSE)

found <- list(
  versions = lapply(setNames(nm = c("survival", "coxme", "nnet", "TMB")), packageDescription, fields = "Version"),
  new = as.list(new), times = times,
  coxph = list(
    plain("Surv(stop, status) ~ x + f", "breslow"),
    plain("Surv(stop, status) ~ x * f + offset(o)", "efron"),
    plain("Surv(start, stop, status) ~ x + strata(s)", "efron"),
    plain("Surv(start, stop, status) ~ x + f + strata(s)", "breslow", "w"),
    plain("Surv(stop, status) ~ x + f", "efron", "w")
  ),
  coxme = list(
    frail("Surv(start, stop, status) ~ x + strata(s) + (1 | g)", "efron"),
    frail("Surv(stop, status) ~ x + (1 | g) + (1 | h)", "breslow"),
    frail("Surv(stop, status) ~ x + f + (1 + x | g)", "efron")
  ),
  multinomial = mixed(FALSE), dirichlet_multinomial = mixed(TRUE),
  nnet = list(
    loglik = -net$value, coef = as.list(setNames(as.vector(t(coef(net))), rownames(vcov(net)))),
    se = unname(sqrt(diag(vcov(net)))), fitted = fitted(net)[1:3, ]
  )
)
jsonlite::write_json(found, "peers.json", auto_unbox = TRUE, digits = 10, null = "null")
