"""What people do with traces. It uses the core as any other program would."""
