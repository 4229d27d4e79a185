"""The attention operators on DTensors."""
