"""`tandem serve`: starts the APIs, the gateway and the deployment, and stops them in order."""
