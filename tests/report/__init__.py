"""A package, so that its tests share one browser, which closes when they are done."""
