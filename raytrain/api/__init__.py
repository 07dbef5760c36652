"""The functions that `import raytrain` offers. The command line calls them too."""
