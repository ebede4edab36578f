"""What we are measured against, besides Lightning. Their replicas are plain torch, and import no Lightning."""
