"""Passes that autograd, `grad` and `vmap` can follow. They overwrite nothing."""
