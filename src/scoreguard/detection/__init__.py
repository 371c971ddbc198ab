"""From a score table to a verdict: methods, rules, calibration and the detector file. No torch."""
