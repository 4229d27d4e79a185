"""Transfers between ranks: the channel, its roll call, hooks and errors, and the collectives."""
