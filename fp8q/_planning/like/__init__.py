"""`--like`: a plan that takes its layout from a quantized release."""
