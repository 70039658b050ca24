"""Turns the export's sizes and guards into symbols and conditions."""
