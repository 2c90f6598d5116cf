"""The layouts that pack many rows into each file: Parquet and WebDataset."""
