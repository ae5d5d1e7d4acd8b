"""The wording that the guard and its features share: findings, hints, notes and reproducers."""
