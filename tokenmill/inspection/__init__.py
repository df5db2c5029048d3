"""Look into stored datasets: `inspect` and `trace`. Neither needs Beam or torch."""
