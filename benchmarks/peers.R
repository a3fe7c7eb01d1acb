# Times one R peer on data in memory, fitting each response in turn. Prints the seconds, then the slopes.
# Usage: Rscript peers.R METHOD FILE N P D REPEATS
arguments <- commandArgs(trailingOnly = TRUE)
method <- arguments[1]
sizes <- as.integer(arguments[3:6])
values <- matrix(readBin(arguments[2], "double", sizes[1] * (sizes[2] + sizes[3])), sizes[1])
x <- values[, seq_len(sizes[2]), drop = FALSE]
y <- values[, -seq_len(sizes[2]), drop = FALSE]
rm(values)
fit <- switch(method,
  conquer = function(x, y) conquer::conquer(x, y)$coeff[-1],
  `conquer-bootstrap` = function(x, y) conquer::conquer(x, y, ci = "bootstrap", B = 200)$coeff[-1],
  lmrob = function(x, y) suppressWarnings(robustbase::lmrob(y ~ x))$coefficients[-1],
  `quantreg-pfn` = function(x, y) suppressWarnings(quantreg::rq.fit.pfn(cbind(1, x), y))$coefficients[-1]
)
invisible(loadNamespace(switch(method, `quantreg-pfn` = "quantreg", lmrob = "robustbase", "conquer")))
set.seed(1)
seconds <- c()
# Sys.time resolves microseconds, and system.time only milliseconds. A quick fit is repeated for longer.
while (length(seconds) < sizes[4] || sum(seconds) < 0.3) {
  start <- Sys.time()
  slopes <- sapply(seq_len(ncol(y)), function(j) fit(x, y[, j]))
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
cat(format(c(median(seconds), slopes), digits = 15), sep = "\n")
