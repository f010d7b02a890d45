"""Forward and backward data by Winograd's minimal filtering."""
