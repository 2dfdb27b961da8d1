"""Many runs: settings, folds and seeds."""
