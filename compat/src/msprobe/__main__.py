from msprobe.command import main

raise SystemExit(main())
