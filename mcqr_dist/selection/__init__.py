"""Choosing a few covariates from very many, before the ordinary fit."""
