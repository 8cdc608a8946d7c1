"""Speed and memory, as ratios within one run. docs/performance.md gives the method and the figures."""
