# Times a growth chart of body mass index by GAMLSS and by qgam, under several settings of each.
#
#   Rscript benchmarks/growth_chart.R DATA.csv
#
# It writes the data to DATA.csv, and prints the seconds and the pinball loss of each setting as CSV.
load_seconds <- c(
  GAMLSS = system.time(suppressMessages(library(gamlss)))[["elapsed"]],
  qgam = system.time(suppressMessages(library(qgam)))[["elapsed"]]
)
write.csv(dbbmi, commandArgs(TRUE)[1], row.names = FALSE)
rows <- data.frame(x = sqrt(dbbmi$age), y = dbbmi$bmi)
grid <- data.frame(x = sqrt(seq(min(dbbmi$age), max(dbbmi$age), length.out = 300)))
q <- c(0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)

fit_gamlss <- function(...) {
  fit <- do.call(gamlss, list(
    y ~ pb(x), sigma.formula = ~pb(x), nu.formula = ~pb(x), family = "BCTo", data = quote(rows), ...
  ))
  parameters <- predictAll(fit, newdata = grid, data = rows)[fit$parameters]
  sapply(q, function(p) do.call(qBCTo, c(list(p), parameters)))
}

fit_qgam <- function(basis, ...) {
  formulas <- eval(bquote(list(y ~ s(x, k = 20, bs = .(basis)), ~s(x, bs = .(basis)))))
  fit <- mqgam(formulas, data = rows, qu = q, ...)
  sapply(q, function(p) qdo(fit, p, predict, newdata = grid))
}

compute_pinball_loss <- function(centiles) {
  mean(sapply(seq_along(q), function(k) {
    residual <- rows$y - approx(grid$x, centiles[, k], rows$x, rule = 2)$y
    pmax(q[k] * residual, (q[k] - 1) * residual)
  }))
}

time_setting <- function(peer, call) {
  seconds <- system.time(capture.output(centiles <- suppressWarnings(eval(call))))[["elapsed"]]
  data.frame(
    peer, setting = paste(deparse(call), collapse = ""), seconds,
    load_seconds = load_seconds[[peer]], loss = compute_pinball_loss(centiles)
  )
}

write.csv(row.names = FALSE, rbind(
  time_setting("GAMLSS", quote(fit_gamlss())),
  time_setting("GAMLSS", quote(fit_gamlss(c.crit = 0.5, i.control = glim.control(cc = 0.1, bf.tol = 0.1)))),
  time_setting("GAMLSS", quote(fit_gamlss(c.crit = 0.5, i.control = glim.control(cc = 0.9, bf.tol = 0.5)))),
  time_setting("qgam", quote(fit_qgam("tp"))),
  time_setting("qgam", quote(fit_qgam("tp", discrete = TRUE))),
  time_setting("qgam", quote(fit_qgam("cr", discrete = TRUE)))
))
