# Metrics go to the console only.
{}
