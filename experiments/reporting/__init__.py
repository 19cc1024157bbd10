"""What audits and comparisons share: estimates with intervals, and pages."""
