"""Apply a saved model to a mains meter: input validation, prediction and energy totals."""
