# Joint 95% bands of mgcv's mean or of qgam's 90th centile, by simulating each one's posterior.
#
#   Rscript benchmarks/band_peers.R DIRECTORY PEER
#
# It reads points.csv and each N.train, and writes N.band with the edges and the seconds taken.
suppressMessages({library(mgcv); library(qgam)})
arguments <- commandArgs(TRUE)
points <- read.csv(file.path(arguments[1], "points.csv"))
formula <- reformulate(sprintf("s(%s, k = 20)", names(points)), "y")
set.seed(0)

for (file in Sys.glob(file.path(arguments[1], "*.train"))) {
  rows <- read.csv(file)
  start <- proc.time()[["elapsed"]]
  capture.output(fit <- if (arguments[2] == "mgcv") gam(formula, data = rows, method = "REML") else qgam(formula, rows, 0.9))
  terms <- predict(fit, points, type = "lpmatrix")
  covariance <- vcov(fit, unconditional = TRUE)
  errors <- sqrt(rowSums((terms %*% covariance) * terms))
  draws <- terms %*% t(rmvn(2000, 0 * coef(fit), covariance))
  margins <- errors * quantile(apply(abs(draws) / errors, 2, max), 0.95)
  estimate <- terms %*% coef(fit)
  band <- cbind(estimate - margins, estimate + margins, proc.time()[["elapsed"]] - start)
  write.table(band, sub("train$", "band", file), row.names = FALSE, col.names = FALSE)
}
