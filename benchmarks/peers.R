# Seven centiles by GAMLSS and by qgam, for each training file in a folder.
#
#   Rscript benchmarks/peers.R export FOLDER   writes real data sets from R's packages
#   Rscript benchmarks/peers.R fit FOLDER      reads NAME.train and NAME.at, writes NAME.gamlss and NAME.qgam
#
# A fit that fails writes nothing.
suppressMessages({library(gamlss); library(qgam)})
arguments <- commandArgs(TRUE)
folder <- arguments[2]
q <- c(0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)

export <- function() {
  write <- function(name, x, y) write.csv(na.omit(data.frame(x, y)), file.path(folder, paste0(name, ".csv")), row.names = FALSE)
  data(CPS1988, DJIA8012, package = "AER"); data(MelTemp, package = "quantreg")
  returns <- 100 * diff(log(as.numeric(DJIA8012)))
  volatility <- sqrt(stats::filter(0.06 * returns^2, 0.94, "recursive", init = 1))
  wages <- CPS1988[round(seq(1, nrow(CPS1988), length.out = 6000)), ]
  write("bmi", dbbmi$age, dbbmi$bmi)
  write("height", dbhh$age, dbhh$ht)
  write("head", db$age, db$head)
  write("abdomen", abdom$x, abdom$y)
  write("grip", grip$age, grip$grip)
  write("rent", rent$Fl, rent$R)
  write("wages", wages$experience, wages$wage)
  write("melbourne", head(as.numeric(MelTemp), -1), as.numeric(MelTemp)[-1])
  write("dow", head(as.numeric(volatility), -1), returns[-1])
}

by_gamlss <- function(rows, at) {
  # The Box-Cox t family needs positive y, and the skew t does not. The one of least AIC is kept.
  families <- if (all(rows$y > 0)) c("BCTo", "ST3") else c("ST3", "NO")
  rows <<- rows  # predictAll looks for the data globally
  fits <- lapply(families, function(family) try(do.call(gamlss, list(
    y ~ pb(x), sigma.formula = ~pb(x), nu.formula = ~pb(x), family = family, data = quote(rows), n.cyc = 30, trace = FALSE
  )), silent = TRUE))
  best <- which.min(sapply(fits, function(fit) if (inherits(fit, "try-error")) Inf else AIC(fit)))
  parameters <- predictAll(fits[[best]], newdata = at, data = rows)
  sapply(q, function(p) do.call(paste0("q", families[best]), c(list(p), parameters[fits[[best]]$parameters])))
}

by_qgam <- function(rows, at) {
  fit <- mqgam(list(y ~ s(x, k = 20), ~s(x)), data = rows, qu = q)
  sapply(q, function(p) qdo(fit, p, predict, newdata = at))
}

if (arguments[1] == "export") export() else for (file in Sys.glob(file.path(folder, "*.train"))) {
  for (peer in c("gamlss", "qgam")) {
    out <- sub("train$", peer, file)
    if (!file.exists(out)) try({
      at <- read.csv(sub("train$", "at", file))
      capture.output(found <- get(paste0("by_", peer))(read.csv(file), at))
      write(t(found), out, ncolumns = 1)
    }, silent = TRUE)
  }
}
