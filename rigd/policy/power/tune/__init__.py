"""`rigctl power tune`: which cap to try next, what was measured at it, and which one to recommend."""
