"""The status page that browsers get at `/`. Its files are in the gateway's `static` folder."""
